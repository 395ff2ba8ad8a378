"""What travels between clients: topologies, attacks, compression and bytes sent."""
