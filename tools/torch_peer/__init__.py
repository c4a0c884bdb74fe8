"""jaxseg's networks and BaseASS epoch in tuned PyTorch: the peer that its speed is compared with.

Run `python -m tools.torch_peer --help`. Nothing here imports jaxseg, so it can run in an environment of its own.
"""
