"""`python -m stoker`, which is how launchers such as torchrun can start the command."""

from stoker._cli import main

main()
