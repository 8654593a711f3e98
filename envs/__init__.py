"""The environments that ship with SkillForge."""
