from tflaunch.agent.loop import main

main()
