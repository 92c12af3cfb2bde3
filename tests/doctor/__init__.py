"""Tests of the commands that look at a whole cluster. They share one, which ends with them."""
