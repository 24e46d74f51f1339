from tests.workflow.conftest import hub, pair, project

__all__ = ["hub", "pair", "project"]
