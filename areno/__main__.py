"""`python -m areno`, which is how `torchrun` and `accelerate launch` start the command line."""

from areno.cli import main

main()
