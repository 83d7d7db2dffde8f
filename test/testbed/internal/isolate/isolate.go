// Package isolate runs the calling program again in private mount, network, PID, IPC and UTS
// namespaces, and removes whatever it leaves behind.
//
// Three processes share the one executable. The supervisor stays on the host, owns the bed's
// directory and cgroup, and removes them at the end. Init is process 1 of the namespaces: it sets
// up the mounts and reaps orphans, and when it ends the kernel ends every other process there,
// and with them every mount and link. The body does the work.
package isolate

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"syscall"
)

const (
	stageVar   = "NODEKIT_TESTBED_STAGE"
	dirVar     = "NODEKIT_TESTBED_DIR"
	stageInit  = "init"
	stageBody  = "body"
	listenerFD = 3
)

// ExitInterrupted is the result of [Run] after SIGINT, SIGTERM or SIGHUP.
const ExitInterrupted = 130

// Bed is what the body may use.
type Bed struct {
	// Dir is a directory for state. The host sees its files, but not mounts made below it.
	Dir string
	// LogDir is a directory that is kept if the body fails.
	LogDir string
	// Cgroup is the path of a cgroup that exists in every hierarchy.
	Cgroup string
}

func bedAt(dir, logRoot string) Bed {
	name := filepath.Base(dir)
	return Bed{Dir: dir, LogDir: filepath.Join(logRoot, name), Cgroup: "/" + name}
}

// Run calls body in new namespaces and returns the code that the program must now exit with.
// Whatever the program did before the call, it does again in two more processes.
//
// The listener is on the host's loopback interface, and is the only way in from outside.
// The bed's LogDir is made in logRoot.
func Run(logRoot string, body func(Bed, net.Listener) int) (int, error) {
	switch os.Getenv(stageVar) {
	case stageInit:
		return runInit()
	case stageBody:
		bed := bedAt(os.Getenv(dirVar), logRoot)
		file := os.NewFile(listenerFD, "host listener")
		listener, err := net.FileListener(file)
		// Children must not take themselves for a stage: they may want a bed of their own.
		if err := errors.Join(err, file.Close(), os.Unsetenv(stageVar), os.Unsetenv(dirVar)); err != nil {
			return 1, err
		}
		return body(bed, listener), nil
	default:
		return supervise(logRoot)
	}
}

func supervise(logRoot string) (int, error) {
	if os.Geteuid() != 0 {
		return 1, errors.New("running containers needs root")
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT)

	bed, release, err := claim(logRoot)
	if err != nil {
		return 1, err
	}
	code, err := runNamespaces(bed, signals)
	err = errors.Join(err, release(), sweep())
	if err != nil {
		code = max(code, 1)
	}
	if code == 0 || code == ExitInterrupted {
		return code, os.RemoveAll(bed.LogDir)
	}
	if os.Remove(bed.LogDir) != nil { // It is not empty.
		fmt.Fprintln(os.Stderr, "testbed: logs are kept in", bed.LogDir)
	}
	return code, err
}

func runNamespaces(bed Bed, signals <-chan os.Signal) (int, error) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return 1, err
	}
	defer listener.Close()
	file, err := listener.File()
	if err != nil {
		return 1, err
	}
	defer file.Close()

	cmd := nextStage(stageInit, file)
	cmd.Env = append(cmd.Env, dirVar+"="+bed.Dir)
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWNET | syscall.CLONE_NEWPID | syscall.CLONE_NEWIPC | syscall.CLONE_NEWUTS,
		Pdeathsig:  syscall.SIGKILL,
		Setsid:     true, // Ctrl-C reaches the supervisor alone.
	}
	// Pdeathsig follows the thread that started the process.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cmd.Start(); err != nil {
		return 1, fmt.Errorf("creating namespaces: %w", err)
	}
	exited := make(chan struct{})
	go func() {
		_ = cmd.Wait() // The exit code is read below.
		close(exited)
	}()
	for {
		select {
		case <-exited:
			return exitCode(cmd.ProcessState.Sys().(syscall.WaitStatus)), nil
		case sig := <-signals:
			if sig == syscall.SIGQUIT { // The body's goroutines are the ones worth dumping.
				_ = cmd.Process.Signal(sig)
				continue
			}
			_ = cmd.Process.Kill() // It fails only if init has ended already.
			<-exited
			return ExitInterrupted, nil
		}
	}
}

func runInit() (int, error) {
	if os.Getpid() != 1 {
		return 1, fmt.Errorf("%s is set outside a test bed", stageVar)
	}
	if err := mountPrivate(); err != nil {
		return 1, err
	}
	quit := make(chan os.Signal, 1)
	signal.Notify(quit, syscall.SIGQUIT)
	cmd := nextStage(stageBody, os.NewFile(listenerFD, "host listener"))
	if err := cmd.Start(); err != nil {
		return 1, err
	}
	go func() { _ = cmd.Process.Signal(<-quit) }()
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, 0, nil)
		if err != nil && !errors.Is(err, syscall.EINTR) {
			return 1, fmt.Errorf("reaping: %w", err)
		}
		if pid == cmd.Process.Pid {
			return exitCode(status), nil
		}
	}
}

func nextStage(stage string, listener *os.File) *exec.Cmd {
	return &exec.Cmd{
		Path:       "/proc/self/exe",
		Args:       os.Args,
		Env:        append(os.Environ(), stageVar+"="+stage),
		Stdout:     os.Stdout,
		Stderr:     os.Stderr,
		ExtraFiles: []*os.File{listener},
	}
}

func exitCode(status syscall.WaitStatus) int {
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}
