package oom

import (
	"fmt"
	"testing"
)

// chosenRecord is the kernel's, with "" for the machine.
func chosenRecord(fullCgroup, cgroup, name string, pid int) string {
	constraint, limit := "CONSTRAINT_MEMCG", "oom_memcg="+fullCgroup
	if fullCgroup == "" {
		constraint, limit = "CONSTRAINT_NONE", "global_oom"
	}
	return fmt.Sprintf("6,901,5,-;oom-kill:constraint=%s,nodemask=(null),cpuset=a1,mems_allowed=0-1,%s,task_memcg=%s,task=%s,pid=%d,uid=0\n",
		constraint, limit, cgroup, name, pid)
}

const (
	cgroupFull  = "Memory cgroup out of memory"
	machineFull = "Out of memory"
)

func killedRecord(cause, name string, pid int) string {
	return fmt.Sprintf("3,902,6,-;%s: Killed process %d (%s) total-vm:35040kB, anon-rss:32256kB, file-rss:4kB, shmem-rss:0kB, UID:0 pgtables:104kB oom_score_adj:997\n",
		cause, pid, name)
}

const groupRecord = "6,903,7,-;Tasks in /kubepods/web/a1 are going to be killed due to memory.oom.group set\n"

func TestParseRecord(t *testing.T) {
	tail := process{"tail", 7}
	for _, c := range []struct {
		record string
		want   any
	}{
		{chosenRecord("/p", "/p/c", "tail", 7), victimChosen{tail, "/p/c", "/p"}},
		{chosenRecord("", "/p/c", "tail", 7), victimChosen{tail, "/p/c", ""}},
		{
			"6,1,2,-,caller=T7;oom-kill:constraint=CONSTRAINT_MEMORY_POLICY,nodemask=0,2,cpuset=/,mems_allowed=0,2,global_oom,task_memcg=/,task=tail,pid=7,uid=9\n KEY=x\n",
			victimChosen{tail, "/", ""},
		},
		{killedRecord(cgroupFull, "tail", 7), processKilled{tail, false}},
		{killedRecord(machineFull, "tail", 7), processKilled{tail, true}},
		{killedRecord(machineFull+" (oom_kill_allocating_task)", "tail", 7), processKilled{tail, true}},
		{groupRecord, groupKilled{}},
		{"4,1,2,-;tail invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0\n", killerInvoked{}},
		{"", nil},

		// A process has written it to the log.
		{"11" + killedRecord(machineFull, "tail", 7)[1:], nil},
		{"14" + chosenRecord("/p", "/p/c", "tail", 7)[1:], nil},
		// It is the rest of a line, which starts at a cgroup's name.
		{"4" + killedRecord(machineFull, "tail", 7)[1:], nil},
		// A container has made the cgroups ",task_memcg=", "other" and "c", each within the last.
		{chosenRecord("/p/c/,task_memcg=/other/c", "/p/c/,task_memcg=/other/c", "tail", 7), nil},
	} {
		if got := parseRecord([]byte(c.record)); got != c.want {
			t.Errorf("%q gives %+v, want %+v", c.record, got, c.want)
		}
	}
}

func FuzzNameChangesNothingElse(f *testing.F) {
	for _, name := range []string{",task_memcg=/x", ",global_oom", ",oom_memcg=/x", ",pid=1,uid=0", ",task=x", ") total-vm:", "Out of memory: ", "\n3,1,1,-;Out", ";"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, raw string) {
		var name string
		for _, b := range []byte(raw[:min(len(raw), 15)]) {
			if b < ' ' || b > '~' || b == '\\' {
				name += fmt.Sprintf(`\x%02x`, b)
			} else {
				name += string(rune(b))
			}
		}
		victim := process{name, 7}
		for record, want := range map[string]any{
			chosenRecord("/p", "/p/c", name, 7):                       victimChosen{victim, "/p/c", "/p"},
			chosenRecord("", "/p/c", name, 7):                         victimChosen{victim, "/p/c", ""},
			killedRecord(cgroupFull, name, 7):                         processKilled{victim, false},
			"3,1,1,-;" + name + " invoked oom-killer: gfp_mask=0xcc0": nil,
		} {
			if got := parseRecord([]byte(record)); got != want {
				t.Errorf("%q gives %+v, want %+v", record, got, want)
			}
		}
	})
}
