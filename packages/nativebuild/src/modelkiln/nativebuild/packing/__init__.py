"""From built variants to payloads that load on another machine."""
