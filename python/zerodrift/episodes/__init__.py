"""Tools and environments: the Python side of an episode. The engine sees only its token ids."""
