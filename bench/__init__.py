"""The benchmarks. This file keeps an installed package named `bench` from hiding them."""
