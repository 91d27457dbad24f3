"""Statistical functions on arrays, with no dependency on the study or the pipeline.

Throughout, `y_true` is the binary outcome (True for an event), `y_pred` is the model's flag, and `y_score` is a
continuous score that rises with risk. A cluster is one patient's stays. `z` is a critical value of the standard normal
distribution.
"""
