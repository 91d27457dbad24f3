"""The baseline model and the bias mitigation methods, behind the `Method` interface of `base.py`.

A new method is one module in `preprocessing`, `inprocessing` or `postprocessing`, and one line in `registry.py`.
"""
