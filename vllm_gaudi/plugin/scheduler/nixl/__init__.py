"""The scheduler's share of the NixlConnector. `features.transfer.remote` explains loans."""
