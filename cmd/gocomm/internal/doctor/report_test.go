package doctor

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gocomm/internal/tooling"
)

func TestJSON(t *testing.T) {
	text, err := Report{
		Findings: []Finding{{"ucx", Warning, "old", "Update it."}},
		UCX:      &UCX{"1.13", "/lib/libucp.so.0", []string{"host"}},
		GPUs:     []GPU{{"GPU-a", "A GPU", "0000:3b:00.0", 1024}},
	}.JSON()
	require.NoError(t, err)
	assert.JSONEq(t, `{"format": 1, "version": "`+tooling.Version+`",
		"checks": [{"name": "ucx", "state": "warning", "detail": "old", "advice": "Update it."}],
		"ucx": {"version": "1.13", "path": "/lib/libucp.so.0", "memory_types": ["host"]},
		"gpus": [{"uuid": "GPU-a", "name": "A GPU", "pci_id": "0000:3b:00.0", "memory": 1024}]}`, text)
}
