"""Signs launches, so that a master that has no record of one can believe an agent's report of it.

Without that, any agent could claim another's task after a restart, or invent endings for any framework's tasks.
"""

import hashlib
import hmac

from evenhand.model.agent_messages import Launch


def signature_of(secret: bytes, launch: Launch, agent_id: str) -> bytes:
    """The launch's signature. Agents store it, so what goes into it is a stored format."""
    ids = (launch.launch_id, agent_id, launch.framework_id, launch.task.id)
    text = "\0".join((*ids, launch.role, launch.owner, launch.framework_owner))
    if launch.first_launch_id:
        text += f"\0{launch.first_launch_id}"
    if launch.preemptible:
        text += "\0\0preemptible"
    if gang := launch.gang:
        text += f"\0\0gang\0{gang.gang_id}\0{gang.rank}\0{gang.size}"
    return hashlib.blake2b(text.encode(), key=secret, digest_size=16).digest()


def is_signed(secret: bytes, launch: Launch, agent_id: str) -> bool:
    return hmac.compare_digest(launch.signature, signature_of(secret, launch, agent_id))
