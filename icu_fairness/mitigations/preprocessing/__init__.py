"""Methods that change the training rows, weights or columns, and then refit the baseline's learner."""
