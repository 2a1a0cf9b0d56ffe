"""Timing on the servers of an RPC tracker."""
