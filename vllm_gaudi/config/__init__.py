"""What operators can set: environment variables and bucket files."""
