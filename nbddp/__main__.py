"""`python -m nbddp join TICKET` makes this machine a node of a notebook's group."""

from ._node.join import main

if __name__ == "__main__":
    main()
