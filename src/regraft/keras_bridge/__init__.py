"""Shapes, building and adopting variables. The only package that uses private or backend API."""

from regraft.keras_bridge import probes, verdict

verdict.probes.append(probes.find_faults)
