import { type ComponentChildren, createContext, type JSX } from 'preact';
import type { Actions, Host } from '../actions';
import type { Question } from '../questions';
import type { Store } from '../store';
import type { Answer } from '../types';

export interface Services {
  store: Store;
  actions: Actions;
  host: Host;
}

export const ServicesContext = createContext(null as unknown as Services);
/** The holders whose details are open in a view. A row that moves to a GPU is built anew. */
export const OpenedContext = createContext(null as unknown as Set<string>);

interface ButtonProps {
  label?: string;
  /** Why it cannot be used. It stays focusable, so that a keyboard can reach the reason. */
  unavailable?: string;
  danger?: boolean;
  onClick: () => unknown;
  children: ComponentChildren;
}

export function Button(props: ButtonProps): JSX.Element {
  const { label, unavailable, danger, onClick, children } = props;
  return (
    <button
      type="button"
      class={`gpumem-button${danger ? ' gpumem-danger' : ''}`}
      aria-label={label}
      aria-disabled={unavailable !== undefined}
      title={unavailable === undefined ? label : `Unavailable: ${unavailable}`}
      // The second click of a double click would repeat the action, or undo a toggle.
      onClick={({ detail }) => unavailable === undefined && detail < 2 && void onClick()}
    >
      {children}
    </button>
  );
}

export function sentence(text: string): string {
  const start = /^[a-z]+ /.test(text) ? text.charAt(0).toUpperCase() + text.slice(1) : text;
  return /[.?…]$/.test(start) ? start : `${start}.`;
}

/** Text in which backticks mark code. */
export function Prose({ text }: { text: string }): JSX.Element {
  const pieces = text.split('`');
  return <>{pieces.map((piece, n) => (n % 2 ? <code key={n}>{piece}</code> : piece))}</>;
}

interface OutcomeProps {
  answer: Answer;
  onDismiss: () => void;
  children?: ComponentChildren;
}

/** Green only if memory really came back. */
export function Outcome({ answer, onDismiss, children }: OutcomeProps): JSX.Element {
  const tone = answer.status === 'refused' ? 'bad' : answer.freed ? 'good' : 'plain';
  return (
    <div class={`gpumem-notice gpumem-outcome gpumem-${tone}`}>
      <div>
        {answer.message.split('\n').map(line => (
          <p key={line}>
            <Prose text={sentence(line)} />
          </p>
        ))}
        {answer.notes?.map(note => (
          <p key={note} class="gpumem-quiet">
            <Prose text={note} />
          </p>
        ))}
        {children}
        {answer.cancel && <Button onClick={answer.cancel}>Cancel</Button>}
      </div>
      {answer.status !== 'queued' && (
        <button type="button" class="gpumem-dismiss" aria-label="Dismiss" onClick={onDismiss} />
      )}
    </div>
  );
}

export function QuestionBody({ question }: { question: Question }): JSX.Element {
  return (
    <div class="gpumem-question">
      <ul>
        {question.items.map(({ name, facts }, position) => (
          <li key={position}>
            <strong>{name}</strong>
            <span class="gpumem-quiet">{facts}</span>
          </li>
        ))}
      </ul>
      {question.code && <pre class="gpumem-code">{question.code}</pre>}
      {question.consequences.map(line => (
        <p key={line}>{line}</p>
      ))}
    </div>
  );
}
