"""Works out the right answer to a call, and how far from it a sound kernel may be.

Start at `answer`. Two words recur: the *truth* is the reference's result in float64, and the *yardstick* is its result
in the case's own dtypes, which shows how much error those dtypes cause.
"""
