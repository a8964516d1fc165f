from tests.agent.gpus.drivers import drivers, nvml_folder

__all__ = ["drivers", "nvml_folder"]
