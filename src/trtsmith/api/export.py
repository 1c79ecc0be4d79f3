from trtsmith.api.build import export  # noqa
