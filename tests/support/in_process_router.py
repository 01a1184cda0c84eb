"""A real router in front of real nodes, all in the test's process."""

from msgspec.structs import replace

from kvrelay.protocol.events import Received
from kvrelay.protocol.messages import Submit
from kvrelay.router.tokenizer import Tokenizer
from tests.support.in_process_nodes import InProcessNodes
from tests.support.router_harness import RouterHarness


class InProcessRouter(RouterHarness):
    """The nodes run each sequence to its end as it is submitted, with a hand-off if it generates."""

    def __init__(self, folder, **flags):
        self.tokenizer = Tokenizer(folder, flags.get("chat_template"))
        super().__init__(self.tokenizer, **flags)
        self.node.mode, nodes = "hold", InProcessNodes(folder)
        send, deliver = self.node.send, nodes.deliver

        def send_and_run(node, message):
            send(node, message)
            if isinstance(message, Submit):
                prefill = "prefill" if message.sampling.max_new_tokens else None
                # The router has the fake node's version of the weights, which the real ones would refuse.
                nodes.decode.inbox.append(Received("router", replace(message, prefill=prefill, weights=None)))
                nodes.run()

        def deliver_or_tell(sender, sent):
            return self.node.tell(sent.message) if sent.peer == "router" else deliver(sender, sent)

        self.node.send, nodes.deliver = send_and_run, deliver_or_tell

    def refusal(self, path, body):
        status, reply = self.call(path, body)
        assert status == 400, reply
        return reply["error"]["message"]
