from evenhand.agent.isolation.users import Users
from evenhand.model import ErrorCode, EvenhandError


def refuse_users(monkeypatch, agent_id):
    """This agent of a rig refuses every task's user. The list that it returns grows with each refusal."""
    admit, refused = Users.admit, []

    def admit_elsewhere(users, name):
        if agent_id in users.tasks.parts:
            refused.append(name)
            raise EvenhandError(ErrorCode.FORBIDDEN, "the agent's machine has no such user")
        return admit(users, name)

    monkeypatch.setattr(Users, "admit", admit_elsewhere)
    return refused
