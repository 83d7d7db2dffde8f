package stats

import (
	"errors"
	"os"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// maxDescriptors is how many of a container's file descriptors are looked at. Each takes
// a system call, and no container may make the node's scrape time out.
const maxDescriptors = 200_000

// listProcesses fills in the process IDs of a pod's containers.
func (p *Provider) listProcesses(pod *podSample) error {
	var errs []error
	for i := range pod.containers {
		if c := &pod.containers[i]; c.cgroup != "" {
			var err error
			c.pids, err = p.cgroups.processes(c.cgroup)
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// processes lists those of a cgroup and of any below it, as a container with systemd has.
func (h hierarchy) processes(cgroup string) (pids []int, _ error) {
	files := h.open("memory", cgroup)
	defer files.close()
	for word := range strings.FieldsSeq(files.text("cgroup.procs")) {
		if pid, err := strconv.Atoi(word); err == nil {
			pids = append(pids, pid)
		}
	}
	const linksOfALeaf = 2 // Each directory in it adds one.
	var stat unix.Stat_t
	if unix.Fstat(files.fd, &stat) != nil || stat.Nlink == linksOfALeaf {
		return pids, files.err
	}
	entries, err := os.ReadDir(files.dir)
	errs := []error{files.err, unlessGone(err)}
	for _, entry := range entries {
		if entry.IsDir() {
			below, err := h.processes(path.Join(cgroup, entry.Name()))
			pids, errs = append(pids, below...), append(errs, err)
		}
	}
	return pids, errors.Join(errs...)
}

// openFiles is what the processes of a container have open.
type openFiles struct {
	descriptors, sockets figure
	// softLimit is the limit on the descriptors of its first process.
	softLimit figure
}

// openFilesOf leaves the counts unknown if the agent may not look into a process, or
// if there are more than maxDescriptors.
func (p *Provider) openFilesOf(pids []int) (open openFiles) {
	if len(pids) == 0 {
		return open
	}
	open.softLimit = p.descriptorLimit(pids[0])
	var count descriptorCount
	var seen bool
	for _, pid := range pids {
		err := count.add(p.opts.ProcMount + "/" + strconv.Itoa(pid) + "/fd")
		if unlessGone(err) != nil {
			return open
		}
		seen = seen || err == nil
	}
	open.descriptors, open.sockets = figure{count.all, seen}, figure{count.sockets, seen}
	return open
}

func (p *Provider) descriptorLimit(pid int) figure {
	files := openKernelFiles(p.opts.ProcMount + "/" + strconv.Itoa(pid))
	defer files.close()
	// The line is like "Max open files    1024    4096    files". This limit can't be "unlimited".
	_, rest, _ := strings.Cut(files.text("limits"), "Max open files")
	soft, _, _ := strings.Cut(strings.TrimLeft(rest, " "), " ")
	return parseFigure(soft)
}

type descriptorCount struct{ all, sockets uint64 }

// add counts the links of a directory /proc/PID/fd.
func (c *descriptorCount) add(dir string) error {
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	const socket = "socket:"
	var entries [4096]byte
	var target [len(socket)]byte
	for {
		n, err := unix.Getdents(fd, entries[:])
		if err != nil || n == 0 {
			return err
		}
		_, _, names := unix.ParseDirent(entries[:n], -1, nil)
		for _, name := range names {
			length, err := unix.Readlinkat(fd, name, target[:])
			if isGone(err) { // It was closed meanwhile.
				continue
			}
			if err != nil {
				return err
			}
			c.all++
			if string(target[:length]) == socket {
				c.sockets++
			}
		}
		if c.all > maxDescriptors {
			return errTooManyFiles
		}
	}
}
