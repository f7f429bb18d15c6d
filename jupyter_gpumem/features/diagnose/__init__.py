"""Why a GPU ran out of memory: a ledger of what held it, and the cheapest plan that makes room.

In the kernel, `failure` takes the facts, with `call` for the failed call and `ledger` for the rest.
Whoever has a snapshot adds `outside`, and then `plan` and `words` are pure functions.
"""
