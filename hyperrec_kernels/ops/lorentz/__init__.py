"""Lorentz maps, distances and optimiser steps."""
