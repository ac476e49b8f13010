"""The derivative rules, keyed by primitive. Importing a module installs its rules."""
