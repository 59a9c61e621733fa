"""Reviews the flags and variables of a start, a plan or a check, in one pass.

An *obstacle* stops a start. A *note* says what is ignored or changed. Each is a line that begins with the operator's
own words for the thing. vLLM and our own checks stop at the first error, so the review sets aside what an error names
and builds the config again, until nothing more is found.
"""
