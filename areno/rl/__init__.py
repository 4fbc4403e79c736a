"""What reinforcement learning needs beside its loss. Imports no torch, so rewards can be checked without it."""
