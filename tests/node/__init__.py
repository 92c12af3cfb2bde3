"""Tests that need a kubelet. They share one cluster, which ends with this package."""
