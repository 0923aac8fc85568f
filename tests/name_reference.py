"""A simple reference for the rules by which a variable moves between the kernel and the ranks."""

RANKS = (0, 1, 2)
STEPS = ("assign", "edit", "rank assigns", "rank edits", "read", "push", "pull")


class Reference:
    """One name, by clocks: each side remembers when it last did what."""

    def __init__(self):
        self.clock = self.assigned_at = 1
        self.kernel = [0]
        # None until a value has crossed, since there is nothing yet that it could differ from.
        self.edited = None
        self.ranks = dict.fromkeys(RANKS)
        self.set_at = dict.fromkeys(RANKS, 0)
        # The ranks whose value is their own work, and those of them whose value is not the kernel's to edit.
        self.theirs, self.diverged = set(), set()

    def step(self, kind, ranks):
        """Returns what the user is told: "replaced", "kept", or both."""
        self.clock += 1
        told = set()
        if kind == "assign":
            self.kernel, self.assigned_at, self.edited = [self.clock], self.clock, None
        elif kind == "edit":
            self.kernel.append(self.clock)
            self.edited = None if self.edited is None else True
        elif kind == "rank assigns":
            for rank in ranks:
                self.ranks[rank], self.set_at[rank] = [self.clock], self.clock
            self.theirs |= ranks
            self.diverged |= ranks
        elif kind == "pull":
            if self.ranks[0] is not None:
                self.kernel, self.edited, self.diverged = list(self.ranks[0]), False, set()
                self.set_at.update({rank: self.clock for rank in RANKS if self.ranks[rank] is not None})
        else:
            stale = {rank for rank in RANKS if kind == "push" or self.set_at[rank] < self.assigned_at}
            if self.edited and self.diverged - stale:
                told.add("kept")
            elif self.edited:
                self.ranks.update({rank: list(self.kernel) for rank in set(RANKS) - stale})
            told |= {"replaced"} if any(self.ranks[rank] != self.kernel for rank in stale & self.theirs) else set()
            for rank in stale:
                self.ranks[rank], self.set_at[rank] = list(self.kernel), self.clock
            self.theirs -= stale
            self.diverged -= stale
            self.edited = False if stale or self.edited else self.edited
            for rank in ranks if kind == "rank edits" else ():
                self.ranks[rank].append(self.clock)
                self.theirs.add(rank)
                self.diverged.add(rank)
        return told
