"""What travels between clients: topologies, compression and bytes sent."""
