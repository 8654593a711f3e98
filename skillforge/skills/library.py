"""Every skill of a run, the retired ones included."""

from collections.abc import Iterable, Iterator

from skillforge.skills.skill import Skill, State


class Library:
    def __init__(self, skills: Iterable[Skill] = ()) -> None:
        self._skills: dict[str, Skill] = {}
        for skill in skills:
            self.add(skill)

    def __iter__(self) -> Iterator[Skill]:
        return iter(self._skills.values())

    def __len__(self) -> int:
        return len(self._skills)

    def __contains__(self, skill_id: str) -> bool:
        return skill_id in self._skills

    def __getitem__(self, skill_id: str) -> Skill:
        return self._skills[skill_id]

    def add(self, skill: Skill) -> None:
        if skill.id in self._skills:
            raise ValueError(f"the library already has a skill with the id {skill.id}")
        self._skills[skill.id] = skill

    def update(self, skill: Skill) -> None:
        if skill.id not in self._skills:
            raise KeyError(skill.id)
        self._skills[skill.id] = skill

    def living(self) -> list[Skill]:
        return [skill for skill in self if skill.state is not State.RETIRED]
