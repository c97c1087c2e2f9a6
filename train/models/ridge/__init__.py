"""Models whose head is fitted in one step, by ridge regression on frozen features."""
