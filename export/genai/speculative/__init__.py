"""The configs that the clients load: each token step checks a draft, and a prompt can take earlier tokens back.

Start with `protocol.py`, then `pipeline.py`.
"""
