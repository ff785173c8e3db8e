"""Rule profiles made from past traffic, as in LiteTrajEval's section II-A, and checked against new traffic."""
