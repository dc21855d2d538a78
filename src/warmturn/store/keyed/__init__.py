"""The disk and remote tiers for the plug-ins, whose values another engine names and lays out."""
