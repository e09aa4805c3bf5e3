// A customer's chat with the airline's desk: `useChat` with its default transport.
import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport } from "ai";
import { useEffect, useState } from "react";
import { createRoot } from "react-dom/client";

const ID = "trip"; // each customer has a session of this name
const transport = new DefaultChatTransport({ api: "/desk/ai-sdk" });

function Desk() {
  const chat = useChat({ id: ID, transport });
  const [text, setText] = useState("");
  const isBusy = chat.status === "submitted" || chat.status === "streaming";
  const isReady = useLog(chat, isBusy) && !isBusy;

  function send(event) {
    event.preventDefault();
    if (!isReady || !text.trim()) return;
    chat.sendMessage({ text });
    setText("");
  }

  // The desk's tools ask only for a yes or a no: as an approval, or as a question in a tool.
  async function answer({ approval, toolCallId }, yes) {
    if (approval) await chat.addToolApprovalResponse({ id: approval.id, approved: yes });
    else await chat.addToolOutput({ toolCallId, output: yes });
    await chat.sendMessage();
  }

  // `chat.stop()` would only hang up, as a reload does, and the turn would go on.
  const stop = () => fetch(`/desk/api/sessions/${ID}/cancel`, { method: "POST" });

  return (
    <>
      <div role="log">
        <p>Hello! I can show your bookings, change TL100, add a bag to it, or refund TL200.</p>
        {chat.messages.map((message) => (
          <div key={message.id} className={message.role}>
            {message.parts.map((part, n) => (
              <Part key={n} part={part} answer={answer} disabled={!isReady} />
            ))}
          </div>
        ))}
      </div>
      {chat.error && <p role="alert">{chat.error.message}</p>}
      <form onSubmit={send}>
        <input aria-label="Message" value={text} onChange={(e) => setText(e.target.value)} />
        {isBusy ? (
          <button key="stop" type="button" onClick={stop}>Stop</button>
        ) : (
          <button key="send" disabled={!isReady}>Send</button>
        )}
      </form>
    </>
  );
}

function Part({ part, answer, disabled }) {
  if (part.type === "text") return <p>{part.text}</p>;
  if (part.type === "data-limit") return <p className="note">The desk has reached a limit.</p>;
  if (part.type === "data-wait" && part.data.status === "open" && !part.data.answerable)
    return <p className="note">Waiting for a {part.data.role ?? "colleague"}.</p>;
  const isQuestion = part.state === "input-available" && !part.providerExecuted;
  if (!isQuestion && part.state !== "approval-requested") return null;
  return (
    <fieldset disabled={disabled}>
      <p>{part.approval?.requestReason ?? part.input.reason}</p>
      <button onClick={() => answer(part, true)}>Yes</button>
      <button onClick={() => answer(part, false)}>No</button>
    </fieldset>
  );
}

/** Keeps the chat equal to the log: after a reload, and when the desk writes of its own accord. */
function useLog(chat, isBusy) {
  const [news, setNews] = useState(0);
  const [loaded, setLoaded] = useState(-1);
  const [hasResumed, setHasResumed] = useState(false);
  const exists = chat.messages.length > (isBusy ? 1 : 0); // the first message makes the session

  useEffect(() => {
    if (!exists) return;
    const session = new EventSource(`/desk/api/sessions/${ID}/stream`);
    const load = () => setNews((count) => count + 1);
    session.onmessage = load;
    // A deleted session ends its stream with an error, or refuses it. Other errors mend themselves.
    session.onerror = ({ data }) => (data || session.readyState === session.CLOSED) && load();
    return () => session.close();
  }, [exists]);

  useEffect(() => {
    if (isBusy || loaded === news) return;
    let isCurrent = true;
    const timer = setTimeout(async () => {
      const response = await fetch(`/desk/ai-sdk/${ID}/messages`);
      const messages = await response.json();
      if (!isCurrent || !response.ok) return;
      chat.setMessages(messages);
      setLoaded(news);
      // A turn that is begun before this has ended would be picked up twice.
      if (loaded < 0) chat.resumeStream().finally(() => setHasResumed(true));
    }, 50); // events come in bursts
    return () => {
      isCurrent = false;
      clearTimeout(timer);
    };
  }, [isBusy, news, loaded]);

  return hasResumed;
}

createRoot(document.querySelector("main")).render(<Desk />);
