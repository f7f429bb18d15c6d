import { Dialog, showDialog } from '@jupyterlab/apputils';
import { Widget } from '@lumino/widgets';
import { render } from 'preact';
import type { Question } from '../questions';
import { QuestionBody } from '../view/parts';

export async function confirm(question: Question): Promise<boolean> {
  const body = new Widget();
  render(<QuestionBody question={question} />, body.node);
  // The second half of a double click would land on the dialog, and answer it.
  const ignore = (click: MouseEvent) => click.detail > 1 && click.stopPropagation();
  document.addEventListener('click', ignore, true);
  const { button } = await showDialog({
    title: question.title,
    body,
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: question.accept })],
    defaultButton: 0, // a stray Enter ends nothing
  });
  document.removeEventListener('click', ignore, true);
  return button.accept;
}
