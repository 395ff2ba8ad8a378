"""The links between clients: their graph, their losses, and the bytes that cross them."""
