"""Running on several processes with torch.distributed. Every rank runs the same loop, and rank 0 writes and prints."""
