package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"gocomm/core"
	"gocomm/internal/settings"
	"gocomm/internal/status"
)

func rendezvousCommand() *cobra.Command {
	var size int
	command := &cobra.Command{
		Use:   "rendezvous [-n N]",
		Short: "Introduce ranks that something else starts",
		Long: `Introduce ranks that something else starts, job after job, until a signal ends it.

It prints a ticket, which the ranks take as GOCOMM_ADDRESS. That holds the secret.
If GOCOMM_ADDRESS is HOST:PORT, it listens there instead, with GOCOMM_SECRET, and
prints no ticket: the ranks take the same two variables.`,
		Example: "  gocomm rendezvous -n 4\n  GOCOMM_ADDRESS=node-a:9000 gocomm rendezvous",
		Args:    cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			if err := checkSize(size, settings.MaxSize); err != nil && command.Flags().Changed("ranks") {
				return err
			}
			return exitWith(0, serveRendezvous(core.Config{Size: size}))
		},
	}
	command.Flags().VarP((*decimal)(&size), "ranks", "n", "a job starts with `N` ranks; by default GOCOMM_SIZE, here or on the ranks")
	return command
}

func serveRendezvous(config core.Config) error {
	signals := []os.Signal{syscall.SIGINT, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		signals = append(signals, syscall.SIGHUP)
	}
	ended, stop := signal.NotifyContext(context.Background(), signals...)
	defer stop()
	rendezvous, err := core.StartRendezvous(config)
	if err != nil {
		return err
	}
	defer rendezvous.Stop()
	s, err := settings.LoadForRendezvous(settings.Given{Size: config.Size, Log: "off"})
	if err != nil {
		return err
	}
	if s.HostPort != "" && !strings.HasSuffix(s.HostPort, ":0") {
		fmt.Fprintln(os.Stderr, "gocomm: serving the rendezvous at", status.Printable(s.HostPort))
	} else if _, err := fmt.Println(rendezvous.Ticket()); err != nil {
		return fmt.Errorf("cannot print the ticket: %w", err)
	}
	<-ended.Done()
	return nil
}
