import { Dialog, showDialog } from '@jupyterlab/apputils';
import { Widget } from '@lumino/widgets';
import { render } from 'preact';
import type { Question } from '../actions';
import { QuestionBody } from '../view/parts';

export async function confirm(question: Question): Promise<boolean> {
  const body = new Widget();
  render(<QuestionBody question={question} />, body.node);
  const { button } = await showDialog({
    title: question.title,
    body,
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: question.accept })],
    defaultButton: 0, // a stray Enter ends nothing
  });
  return button.accept;
}
