"""What routers, nodes and the bootstrap server exchange: messages, directory records, desired state and errors.

Two releases run side by side during an upgrade, so the encoding is fixed: a struct's `tag`, the order of its fields and
their encoded names never change, whatever the class or the field is called here. New fields go last, with a default.
"""
