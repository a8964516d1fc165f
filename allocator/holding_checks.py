"""Checks on the offers and allocations that callers hand back."""

from collections.abc import Sequence

from evenhand.allocator.records import Allocation, Grant
from evenhand.model.errors import ErrorCode, EvenhandError, invalid


def check_booked(allocation: Allocation) -> None:
    if allocation not in allocation.agent.tasks:
        raise EvenhandError(ErrorCode.NOT_FOUND, "the allocation was already released")


def check_poolable(offers: Sequence[Grant]) -> None:
    if not offers or len(set(offers)) < len(offers):
        raise invalid("offer_ids", "must list at least one offer, and none twice")
    for offer in offers:
        check_outstanding(offer)
        if offer.client is not offers[0].client or offer.agent is not offers[0].agent:
            raise invalid("offer_ids", "offers can be pooled only if they are for the same agent and role")
        if offer.preemptible != offers[0].preemptible:
            raise invalid("offer_ids", "a preemptible offer cannot be pooled with one that is not")


def check_outstanding(offer: Grant) -> None:
    if offer not in offer.agent.offers:
        raise EvenhandError(ErrorCode.OFFER_GONE, "the offer is no longer outstanding")
