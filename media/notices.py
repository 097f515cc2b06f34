"""Tells the user what was converted, repaired or left out."""

import logging

logger = logging.getLogger(__name__)


class Notices(list[str]):
    """Messages that were each logged once, as a warning."""

    def add(self, message: str) -> None:
        if message not in self:
            self.append(message)
            logger.warning(message)
