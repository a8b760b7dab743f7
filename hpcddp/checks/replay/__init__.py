"""The replay check: does a peer, given this rank's batch, get the same bits?"""
