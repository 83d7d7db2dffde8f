package oom

import (
	"bytes"
	"regexp"
	"strconv"
	"strings"
)

// A process is one that the kernel has killed.
type process struct {
	// name is as the log has it, with \xNN for each byte that is not printable ASCII.
	name string
	// pid is in the host's namespace.
	pid int
}

// The messages that matter, in the order in which the kernel logs them.
type (
	// killerInvoked and victimChosen are left out when kills come fast.
	killerInvoked struct{}
	victimChosen  struct {
		process
		cgroup string
		// fullCgroup is the one whose limit was reached, or "" for the machine.
		fullCgroup string
	}
	// processKilled is logged for every kill.
	processKilled struct {
		process
		machineWide bool
	}
	// groupKilled says that the kills which follow are of the victim's whole cgroup.
	groupKilled struct{}
)

// The priorities of those messages. What a process writes to the log has a higher number,
// and the rest of a line that was interrupted has that of a warning.
const (
	priorityError   = "3"
	priorityWarning = "4"
	priorityInfo    = "6"
)

// A process's name and the end of a cgroup's path are a pod's own text. So each pattern
// takes what it relies on from before that text, or from the very end.
var (
	chosenPattern = regexp.MustCompile(`^oom-kill:constraint=\w+,nodemask=[^/]*?(?:,cpuset=/[^/]*?)?` +
		`,(?:global_oom|oom_memcg=(/.*?)),task_memcg=(/.*?),task=(.*),pid=(\d+),uid=\d+$`)
	killedPattern = regexp.MustCompile(`^(?:(Out of memory)(?: \(oom_kill_allocating_task\))?: |Memory cgroup out of memory: )?` +
		`Killed process (\d+) \((.*)\) total-vm:`)
	groupPattern = regexp.MustCompile(`^Tasks in /.* are going to be killed due to memory\.oom\.group set$`)
)

// parseRecord returns one of the messages above, or nil. A record is of the form
// "priority,sequence,time,flags;text\n", perhaps with more lines.
func parseRecord(record []byte) any {
	priority, rest, _ := bytes.Cut(record, []byte(","))
	_, text, _ := bytes.Cut(rest, []byte(";"))
	text, _, _ = bytes.Cut(text, []byte("\n"))

	switch string(priority) {
	case priorityWarning:
		if bytes.Contains(text, []byte(" invoked oom-killer: ")) {
			return killerInvoked{}
		}
	case priorityError:
		if match := killedPattern.FindSubmatch(text); match != nil {
			return processKilled{process: newProcess(match[3], match[2]), machineWide: match[1] != nil}
		}
	case priorityInfo:
		if groupPattern.Match(text) {
			return groupKilled{}
		}
		if match := chosenPattern.FindSubmatch(text); match != nil {
			chosen := victimChosen{process: newProcess(match[3], match[4]), cgroup: string(match[2]), fullCgroup: string(match[1])}
			// Otherwise the name of the full cgroup has passed for the next field.
			if isWithin(chosen.cgroup, chosen.fullCgroup) {
				return chosen
			}
		}
	}
	return nil
}

func newProcess(name, pid []byte) process {
	number, _ := strconv.Atoi(string(pid)) // The kernel's own fit.
	return process{name: string(name), pid: number}
}

// isWithin reports whether cgroup is ancestor, or is below it. All are within "".
func isWithin(cgroup, ancestor string) bool {
	return strings.HasPrefix(cgroup+"/", strings.TrimSuffix(ancestor, "/")+"/")
}
