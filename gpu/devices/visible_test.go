package devices

import (
	"slices"
	"strings"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// shown is the middles of the visible devices' UUIDs.
func shown(t *testing.T, m *machine, env ...string) string {
	t.Helper()
	found := probe(m, env)
	require.NoError(t, found.Err)
	var names []string
	for _, d := range found.Visible {
		names = append(names, strings.Split(d.GetUuid(), "-")[1])
	}
	return strings.Join(names, " ")
}

func only(list string) string { return visibleVariable + "=" + list }

func TestRecords(t *testing.T) {
	found := probe(dgx(), nil)
	require.Len(t, found.Visible, 8)
	assert.Empty(t, found.Remarks)
	assert.Equal(t, "550.54.15", found.Driver)
	d := found.Visible[1]
	assert.Equal(t, []any{"GPU-ab1-x", dgx().gpu(1).Name, "0000:3b:00.0", dgx().gpu(1).MemoryInfo.Total}, []any{d.Uuid, d.Name, d.PciId, d.Memory})
}

func TestVisibleDevices(t *testing.T) {
	for list, want := range map[string]string{
		"": "", " ": "", "-1": "", "none": "", "NoDevFiles": "", ",1": "", "8": "", "99999999999999999999": "",
		"2,1": "ab2 ab1", " 2, +1 ,": "ab2 ab1", "1gpu2,2x": "ab1 ab2", "07": "ab7",
		"0,2,-1,1": "ab0 ab2", "0,8,1": "ab0", "0,,1": "ab0", "1,2,1": "", "1,9,1": "ab1",
		"GPU-ab3-x,GPU-ab1": "ab3 ab1", "GPU-ab3,GPU-ab,GPU-ab1": "ab3", "GPU-ab3,GPU-ab3-x": "", "GPU-cd": "",
		"GPU-ab3,1": "ab3", "1,GPU-ab3": "ab1", "MIG-ab3": "", "GPU-AB3": "ab3",
	} {
		assert.Equal(t, want, shown(t, dgx(), only("5"), only(list)), "%q", list)
		assert.False(t, want != "" && hidesAll([]string{only(list)}), "%q", list)
	}
	assert.Equal(t, []string{`"8" in CUDA_VISIBLE_DEVICES names 0 devices, so CUDA ignores it and all that follows`},
		probe(dgx(), []string{only("0,8")}).Remarks)
}

func TestOrder(t *testing.T) {
	m := dgx()
	m.gpu(1).Name, m.gpu(1).CudaComputeCapability.Major = "H100", 9
	m.DeviceGetCountFunc = func() (int, nvml.Return) { return 3, nvml.SUCCESS }
	slices.Reverse(m.Devices[:3]) // NVML's own order counts for nothing.
	assert.Equal(t, "ab1 ab0 ab2", shown(t, m))
	assert.Equal(t, "ab1", shown(t, m, orderVariable+"=FASTEST_FIRST", only("0")))
	assert.Equal(t, "ab0 ab1 ab2", shown(t, m, orderVariable+"=PCI_BUS_ID"))
	assert.Equal(t, "ab0", shown(t, m, orderVariable+"=PCI_BUS_ID", only("0")))
}

func TestGPUsThatACgroupWithholdsHaveNoIndex(t *testing.T) {
	m := dgx()
	m.DeviceGetHandleByIndexFunc = func(index int) (nvml.Device, nvml.Return) {
		if index < 6 {
			return nil, nvml.ERROR_NO_PERMISSION
		}
		return m.Devices[index], nvml.SUCCESS
	}
	assert.Equal(t, "ab7 ab6", shown(t, m, only("1,0")))
	assert.Len(t, probe(m, nil).Remarks, 6)
}

func TestMIG(t *testing.T) {
	m := dgx().partition(1, [2]int{1, 0}, [2]int{1, 1}, [2]int{2, 0}).partition(2, [2]int{5, 0}).partition(3)
	for list, want := range map[string][2]string{
		"MIG-120-x":               {"120", "120"},
		"MIG-25":                  {"250", "250"},
		"MIG-11":                  {"", ""},
		"MIG-GPU-ab1-x/1/1":       {"111", "111"},
		"MIG-GPU-AB1/1/1":         {"111", "111"},
		"MIG-GPU-ab1/3/0":         {"", ""},
		"MIG-250,MIG-111,MIG-110": {"250", "250 111"},
		"0,1":                     {"110", "110 120"},
		"GPU-ab2":                 {"250", "250"},
		"3,4":                     {"ab4", "ab4"},
	} {
		for i, driver := range []string{"550.54.15", "570.86.15"} {
			m.DriverVersion = driver
			assert.Equal(t, want[i], shown(t, m, only(list)), "%q with %s", list, driver)
		}
	}
	found := probe(m, []string{only("MIG-250")})
	assert.Equal(t, []any{"0000:3c:00.0", uint64(5 << 30)}, []any{found.Visible[0].PciId, found.Visible[0].Memory})
	assert.Equal(t, []string{"GPU-ab3-x is in MIG mode, and has no instance for this process"}, found.Remarks)
}
