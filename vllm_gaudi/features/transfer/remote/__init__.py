"""Hands a prompt's pages from a prefill server to a decode server, by NIXL.

The *lender* copies the pages to a mirror on its host while it computes them, and then shows a *ticket* beside the last
one. The ticket is a hash of the prompt and of its pages' ids, and is withdrawn before any of them can change. The
*borrower* works the ticket out from its own request, and must find it both before and after it reads the pages. So it
takes nothing that is unfinished, stale or of another prompt.

The borrower's notices renew a *loan* while its request waits, and return it afterwards. A loan that nobody renews ends.
"""
