package engine

import (
	"gocomm/core/internal/schedule"
	"gocomm/internal/data"
	"gocomm/internal/reduce"
)

// Host memory moves best in small segments and device memory in large ones, and
// all the ranks of a collective must cut alike. So where any rank has a CUDA driver,
// a large collective opens with a survey: an allreduce of one byte, which says
// whether some rank has passed device memory. Its messages carry the collective's
// own number and signature, so they fail and mismatch as the later ones would.

// survey is what a collective needs to be planned after its survey.
type survey struct {
	call   schedule.Call
	kernel reduce.Kernel
	answer [1]byte

	// The call's own, while the answer stands in for its buffers.
	input, output []byte
	device        *deviceUse
}

func (op *Op) beginSurvey() {
	s := op.survey
	if s.answer[0] = 0; op.device != nil {
		s.answer[0] = 1
	}
	s.input, s.output, s.device = op.input, op.output, op.device
	op.input, op.output, op.device = s.answer[:], s.answer[:], nil
	op.surveying, op.kernel = true, reduce.For(data.Uint8, data.Max)
	op.plan.Build(&schedule.Call{Collective: data.Allreduce, Layout: s.call.Layout, Rank: s.call.Rank, ElemSize: 1, Count: 1, InPlace: true})
}

// leaveSurvey gives the call its buffers back, whether or not there is an answer.
func (op *Op) leaveSurvey() {
	s := op.survey
	op.input, op.output, op.device = s.input, s.output, s.device
	s.input, s.output, s.device = nil, nil, nil
	op.surveying, op.kernel = false, s.kernel
}

// endSurvey plans the collective itself.
func (op *Op) endSurvey() {
	op.leaveSurvey()
	call := op.survey.call
	if op.survey.answer[0] != 0 {
		call = call.OnDevice()
	}
	op.plan.Build(&call)
	op.step, op.proddedAt = 0, -1
}
