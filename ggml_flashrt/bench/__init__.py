"""Throughput of stock against FlashRT."""
